"""Private: who runs when. Each of these imports only those below it.

testing/  locks/   the test kit and the lock managers
opening            `open_runtime`, which puts the rest together
agents/            `Agent`, and the driver for the built-in loop
workflows/         the driver for workflows
tools/             a tool call, from its plan to its result
models/            a model call, and the providers
bridges/           threads, asyncio, and calling users' code
api/  observers/   the table of operations and the handles; logs and metrics
runtime/           the kernel
"""
