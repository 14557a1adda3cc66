// Asking for a token, and knowing what it allows. The server checks that again for each request.
import { ask } from "./actions.js";

/** Gives the agents, and the `session` and `scopes` of a session token. */
export async function signIn(client, needsToken) {
  async function agentsWith(token) {
    if (token !== undefined) sessionStorage.token = token.trim().replace(/^Bearer\s+/i, "").replace(/[^ -~]/g, "?");
    client.token = sessionStorage.token;
    return (await client.request("/v1/agents")).agents;
  }
  let agents = null;
  let question = "This server needs a token. The admin token opens everything, and a session token opens its one session.";
  if (!needsToken || sessionStorage.token) {
    agents = await agentsWith().catch((error) => {
      if (!["unauthorized", "forbidden"].includes(error.code)) throw error;
      question = error.message;
      return null;
    });
  }
  agents ??= await ask(question, { confirm: "Sign in", fields: [{ label: "Token", type: "password" }], submit: agentsWith });
  if (!agents) throw new Error("This server needs a token.");
  const claims = needsToken ? claimsOf(sessionStorage.token) : null;
  return { agents, ownSession: claims?.sid, can: (scope) => !claims || claims.scope.split(" ").includes(scope) };
}

export function signOut() {
  sessionStorage.removeItem("token");
  location.reload();
}

function claimsOf(token) {
  try {
    const binary = atob(token.split(".")[1].replaceAll("-", "+").replaceAll("_", "/"));
    const claims = JSON.parse(new TextDecoder().decode(Uint8Array.from(binary, (each) => each.charCodeAt(0))));
    return claims.sid && claims.scope ? claims : null;
  } catch {
    return null;
  }
}
