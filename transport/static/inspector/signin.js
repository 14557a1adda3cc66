// Asking for a token, and knowing what it allows. The server checks that again for each request.
import { ask } from "./actions.js";
import { outbox } from "./outbox.js";
import { kept } from "./place.js";
import { counted } from "./words.js";

/** Gives the agents, and what the user may open. In a mount, that may be only the session `wanted`. */
export async function signIn(client, needsToken, wanted) {
  const isRefusal = (error) => ["unauthorized", "forbidden"].includes(error.code);
  function enter(token) {
    if (token !== undefined) sessionStorage.token = token.trim().replace(/^Bearer\s+/i, "").replace(/[^ -~]/g, "?");
    client.token = sessionStorage.token;
    return client.request("/v1/agents").then(
      (found) => (wanted && !found.access.session && !found.access.scopes.includes("admin") ? forOne() : found),
      (error) => (wanted && !needsToken && isRefusal(error) ? forOne() : Promise.reject(error)),
    );
  }
  const forOne = () => client.request(`/v1/agents?session=${encodeURIComponent(wanted)}`);
  let found = null;
  let question = "This server needs a token. The admin token opens everything, and a session token opens its one session.";
  if (!needsToken || sessionStorage.token) {
    found = await enter().catch((error) => {
      if (!isRefusal(error)) throw error;
      question = needsToken ? error.message : `${error.message} Sign in to this site and reload the page, or give a token that it takes.`;
      return null;
    });
  }
  found ??= await ask(question, { confirm: "Sign in", fields: [{ label: "Token", type: "password" }], submit: enter });
  if (!found) throw new Error(needsToken ? "This server needs a token." : "Sign in to this site first.");
  const { session, scopes } = found.access;
  return { agents: found.agents, ownSession: session, can: (scope) => scopes.includes(scope) };
}

/** Whoever signs in next must find no draft, and must not send what this user wrote. */
export async function signOut() {
  const question = `Sign out, and drop ${counted(outbox.count(), "thing")} that the server does not have yet?`;
  if (outbox.count() && !(await ask(question, { confirm: "Sign out", local: true }))) return;
  sessionStorage.removeItem("token");
  kept.forgetAll();
  location.reload();
}
