// `useChat` is a thin React binding over AbstractChat; this is the same class without React.
export const sdk = await import(process.env.AI_PACKAGE ?? "ai");

export class Chat extends sdk.AbstractChat {
  constructor({ messages = [], ...options }) {
    const state = {
      status: "ready",
      messages,
      pushMessage: (message) => (state.messages = [...state.messages, structuredClone(message)]),
      popMessage: () => (state.messages = state.messages.slice(0, -1)),
      replaceMessage: (at, message) => (state.messages = state.messages.with(at, structuredClone(message))),
      snapshot: structuredClone.bind(globalThis),
    };
    super({ ...options, state });
  }
}
