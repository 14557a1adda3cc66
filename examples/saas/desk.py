"""The support desk: two agents, a monthly budget for each tenant, and a webhook."""

import os

import httpx2

from cellkeep import Agent, Budget, Hooks, ModelRequest, Reply, ToolContext, TurnResult, tool


class Canned:
    """A stand-in for a model, so that the example needs no key. Set MODEL to use a real one."""

    name = "canned"

    async def generate(self, request: ModelRequest, reply: Reply) -> None:
        await reply.usage(input_tokens=2000, output_tokens=500)
        last, offered = request.messages[-1], {spec.name for spec in request.tools}
        asked = next(m.text for m in reversed(request.messages) if m.role == "user")
        if last.name == "refund":
            await reply.text(f"About your refund: {last.result}")
        elif "refund" not in asked.lower():
            await reply.text("How can I help? Try asking for a refund.")
        elif "refund" in offered:
            await reply.tool_call("refund", {"cents": 2500})
        else:
            await reply.tool_call("transfer_to_billing")


@tool(approval=True)
def refund(ctx: ToolContext, cents: int) -> str:
    """Refund the user's last payment."""
    # A payment provider would get ctx.idempotency_key here.
    return f"{cents} cents went back to {ctx.caller} of {ctx.claims['tenant']}."


async def send_webhook(result: TurnResult) -> None:
    """If this raises, cellkeep calls it again. The receiver knows a repeat by its key."""
    async with httpx2.AsyncClient(trust_env=False) as http:
        body = {"key": result.run_id, "session": result.session_id, "text": result.text}
        secret = {"x-secret": os.environ["WEBHOOK_SECRET"]}
        (await http.post(os.environ["WEBHOOK_URL"], json=body, headers=secret)).raise_for_status()


model = os.environ.get("MODEL") or Canned()
budget = Budget(
    cost=0.10, per="month", key=lambda ctx: ctx.claims["tenant"], prices={"canned": (5, 20)}
)
hooks = Hooks(on_complete=send_webhook)
billing = Agent(
    "billing",
    model,
    "You handle refunds.",
    tools=[refund],
    description="Refunds and invoices.",
    hooks=hooks,
)
support = Agent(
    "support", model, "Be brief.", tools=[billing.as_handoff()], middleware=[budget], hooks=hooks
)
