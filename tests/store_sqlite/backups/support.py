import json
import tempfile

from cellkeep import open_runtime_blocking
from cellkeep.store_sqlite.disk.folder import Folder
from cellkeep.store_sqlite.incremental.rounds import Backup
from cellkeep.store_sqlite.incremental.targets import FolderTarget
from cellkeep.store_sqlite.maintenance import backups
from tests.support.processes import cli, succeeds


def quietly(done, total):
    pass


def whole(folder, copy):
    return backups.back_up(folder, Folder(copy), quietly)


def incremental(folder, copy):
    return Backup(folder, FolderTarget(copy)).run(quietly)


def write(data, **states):
    with open_runtime_blocking(data) as runtime:
        for id, state in states.items():
            if state is None:
                runtime.session(id).delete()
            else:
                runtime.session(id).save_state(state, runtime.session(id).snapshot().version)


def states_in(data):
    with open_runtime_blocking(data) as runtime:
        return {s.id: runtime.session(s.id).snapshot().state for s in runtime.sessions().sessions}


def try_to_back_up(data, address, **settings):
    return cli("backup", "--incremental", "--data", data, "--json", "--", address, **settings)


def back_up(data, address):
    """How many sessions the backup holds, and how many were copied and deleted."""
    outcome = try_to_back_up(data, address)
    assert outcome.returncode == 0, outcome.stdout + outcome.stderr
    done = json.loads(outcome.stdout)
    return done["sessions"], done["copied"], done["deleted"]


def restored_states(address):
    with tempfile.TemporaryDirectory() as folder:
        succeeds("restore", address, "--data", folder)
        succeeds("verify", "--data", folder)
        return states_in(folder)
