// An OpenAI-style server: `node provider.mjs PORT`. The last message says how many deltas to send.
// It sends 50 a second, and each is the time at which it was sent.
import http from "node:http";

const chunk = (delta, finish_reason = null) =>
  `data: ${JSON.stringify({ id: "chatcmpl-B9MHDbslfkBeAs8l4bebGdFOJ6PeG", object: "chat.completion.chunk", created: 1, model: "live", choices: [{ index: 0, delta, logprobs: null, finish_reason }] })}\n\n`;

http.createServer({ noDelay: true }, async (request, response) => {
  let left = Number(JSON.parse(Buffer.concat(await request.toArray())).messages.at(-1).content);
  let due = performance.now();
  response.writeHead(200, { "content-type": "text/event-stream" });
  (function send() {
    if (left-- === 0) return response.end(`${chunk({}, "stop")}data: [DONE]\n\n`);
    response.write(chunk({ content: `${(performance.timeOrigin + performance.now()).toFixed(1)} ` }));
    setTimeout(send, (due += 20) - performance.now());
  })();
}).listen({ port: Number(process.argv[2]), host: "127.0.0.1", backlog: 1024 });
