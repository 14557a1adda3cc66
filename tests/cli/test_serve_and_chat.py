import signal
import subprocess

import pytest

from tests.support.processes import CELLKEEP, cli

GOOD = "from cellkeep import Agent\nbot = Agent('bot', 'demo')\n"


def one_line_error(outcome):
    assert outcome.returncode != 0
    (line,) = outcome.stderr.splitlines()
    return line


@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        (None, "no such Python file"),
        ("def broken(:\n", "SyntaxError"),
        ("\n\nimport nothing_by_this_name\n", "app.py, line 3"),
        ("x = 1\n", "no Agent"),
        (GOOD.replace("demo", "openai:m"), "OPENAI_API_KEY"),
        (GOOD + "other = Agent('bot', 'demo')\n", "Two different agents"),
        (GOOD + "async def lifespan():\n    yield 1 / 0\n", "lifespan failed: ZeroDivisionError"),
    ],
)
def test_a_broken_app_gets_one_line_and_leaves_no_data(tmp_path, source, complaint):
    if source is not None:
        (tmp_path / "app.py").write_text(source)
    no_key = {"OPENAI_API_KEY": "", "OPENAI_BASE_URL": ""}
    assert complaint in one_line_error(cli("serve", "app.py", cwd=tmp_path, env=no_key))
    assert not (tmp_path / "cellkeep-data").exists()


def test_a_second_server_is_refused_and_the_first_is_none_the_worse(server_process):
    server = server_process(GOOD)
    again = ("serve", "app", "--port")
    assert "in use by another" in one_line_error(
        cli(*again, 0, "--data", "data", cwd=server.folder)
    )
    assert "port is in use" in one_line_error(cli(*again, server.port, cwd=server.folder))
    assert "no agent" in one_line_error(cli("chat", server.url, "--agent", "x", input="hi\n"))
    assert "You said: hi" in cli("chat", env={"CELLKEEP_URL": server.url}, input="hi").stdout


def test_chat_with_the_demo_calls_tools_and_approves_and_denies(server_process):
    server = server_process(None)
    typed = "\ufeffadd 2 and 3\r\n\nrefund order 7\nY\nrefund order 8\nno\nsay \x1b[2J\n"
    shown = cli("chat", server.url, input=typed).stdout
    assert "[add -> 5]" in shown
    assert "not a language model" in shown
    assert "returned for order 7" in shown
    assert "returned for order 8" not in shown
    assert "refund -> denied" in shown
    assert "\x1b" not in shown


def test_ctrl_c_stops_the_reply_and_the_chat_goes_on(server_process):
    server = server_process(None)
    with subprocess.Popen(
        [*CELLKEEP, "chat", server.url], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as chat:
        chat.stdin.write("wait 600\n")
        chat.stdin.flush()
        while "[wait(" not in chat.stdout.readline():
            pass
        chat.send_signal(signal.SIGINT)
        shown, _ = chat.communicate("add 1 and 1\n", timeout=30)
    assert "[stopped]" in shown
    assert "[add -> 2]" in shown
    assert chat.returncode == 0
