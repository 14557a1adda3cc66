import { CellkeepError, connect, reduce, viewOf } from "../../transport/static/cellkeep.js";

const session = connect("http://127.0.0.1:8484", { token: async () => "t" }).session("s");
const { run } = await session.send("hi", { on_busy: "enqueue" });
const text: string = (await session.result(run.turn_id)).text;
session.subscribe({ onEvents: (events) => events.reduce(reduce, viewOf()).preview?.text })();
export const retryable = (error: unknown) => error instanceof CellkeepError && error.retryable && text;

// @ts-expect-error: not one of on_busy's values
await session.send("hi", { on_busy: "wait" });
