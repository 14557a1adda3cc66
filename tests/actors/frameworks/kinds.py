"""One small agent in each of the ways that the frameworks' own manuals write it.

Each takes the address of a model server, plain functions as tools, and the names of those that
need approval. The imports are inside, so that a server process loads only what it uses.
"""

import os

from cellkeep.frameworks import from_langgraph, from_openai_agents, from_pydantic_ai

PROMPT = "Use the tool to answer."
MODEL = os.environ.get("MODEL", "tiny")


def pydantic_model(url):
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    provider = OpenAIProvider(base_url=url, api_key="sk-secret")
    provider.client.max_retries = 0
    return OpenAIChatModel(MODEL, provider=provider, settings={"temperature": 0})


def langchain_model(url, **settings):
    from langchain_openai import ChatOpenAI

    settings |= {
        "temperature": 0,
        "stream_usage": True,
        "max_retries": 0,
        "use_responses_api": False,
    }
    return ChatOpenAI(model=MODEL, base_url=url, api_key="sk-secret", **settings)


def pydantic_ai(url, tools=(), approve=(), **options):
    from pydantic_ai import Agent, Tool

    tools = [Tool(each, requires_approval=each.__name__ in approve) for each in tools]
    agent = Agent(pydantic_model(url), system_prompt=PROMPT, tools=tools)
    return from_pydantic_ai(agent, **{"name": "bot"} | options)


def sdk_model(url):
    import agents
    from openai import AsyncOpenAI

    class AlwaysStreaming(agents.OpenAIChatCompletionsModel):
        """An agent that is used as a tool asks for a whole reply, and the fake only streams."""

        async def get_response(self, *arguments, **named):
            *_, last = [event async for event in self.stream_response(*arguments, **named)]
            usage = agents.Usage(requests=1, input_tokens=7)
            return agents.ModelResponse(last.response.output, usage, None)

    agents.set_tracing_disabled(True)  # Its traces go to OpenAI.
    return AlwaysStreaming(MODEL, AsyncOpenAI(base_url=url, api_key="sk-secret", max_retries=0))


def openai_agents(url, tools=(), approve=(), **options):
    from agents import Agent, function_tool

    tools = [
        function_tool(each, needs_approval=each.__name__ in approve, failure_error_function=None)
        for each in tools
    ]
    agent = Agent(name="bot", instructions=PROMPT, model=sdk_model(url), tools=tools)
    return from_openai_agents(agent, **options)


def create_agent(url, tools=(), approve=(), **options):
    from langchain.agents import create_agent
    from langchain.agents.middleware import HumanInTheLoopMiddleware

    review = HumanInTheLoopMiddleware(interrupt_on=dict.fromkeys(approve, True))
    graph = create_agent(langchain_model(url), tools, system_prompt=PROMPT, middleware=[review])
    return from_langgraph(graph, **{"name": "bot"} | options)


def with_plain_middleware(url, tools=(), approve=(), **options):
    """Such a graph can be run only with `invoke` or `stream`."""
    from langchain.agents import create_agent
    from langchain.agents.middleware import HumanInTheLoopMiddleware, wrap_tool_call

    review = HumanInTheLoopMiddleware(interrupt_on=dict.fromkeys(approve, True))
    middleware = [review, wrap_tool_call(lambda request, handler: handler(request))]
    graph = create_agent(langchain_model(url), tools, system_prompt=PROMPT, middleware=middleware)
    return from_langgraph(graph, **{"name": "bot"} | options)


def tool_node(url, tools=(), approve=(), **options):
    from langgraph.prebuilt import ToolNode

    return from_langgraph(loop_around(url, tools, ToolNode(tools)), **{"name": "bot"} | options)


def by_hand(url, tools=(), approve=(), **options):
    from langchain_core.messages import ToolMessage
    from langchain_core.tools import tool

    by_name = {each.__name__: tool(each) for each in tools}

    def run_calls(state):
        results = []
        for call in state["messages"][-1].tool_calls:
            seen = by_name[call["name"]].invoke(call["args"])
            results.append(ToolMessage(content=seen, tool_call_id=call["id"]))
        return {"messages": results}

    return from_langgraph(loop_around(url, tools, run_calls), **{"name": "bot"} | options)


def loop_around(url, tools, node, state=None, **compile_options):
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.prebuilt import tools_condition

    model = langchain_model(url).bind_tools(tools) if tools else langchain_model(url)

    async def chat(state):
        return {"messages": [await model.ainvoke([("system", PROMPT), *state["messages"]])]}

    graph = StateGraph(state or MessagesState).add_node(chat).add_node("tools", node)
    graph.add_edge(START, "chat").add_edge("tools", "chat")
    return graph.add_conditional_edges("chat", tools_condition).compile(**compile_options)


WITH_APPROVALS = [pydantic_ai, openai_agents, create_agent, with_plain_middleware]
ALL = [*WITH_APPROVALS, tool_node, by_hand]
