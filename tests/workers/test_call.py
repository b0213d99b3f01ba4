"""What a node does with an executor's call, where a live pool cannot show it."""

import importlib
import pickle
import sys

import pytest

from admitq.workers import call, pickling
from admitq.workers.caller import this_caller


def results(caller, pickled):
    return pickling.load_reply(call.run(caller, pickled), [])


def test_another_python_runs_a_call_only_if_it_holds_no_bytecode(monkeypatch):
    with monkeypatch.context() as there:
        there.setattr(pickling, "PYTHON", "cpython 3.99")
        by_name, _ = pickling.dump_call((abs, {}, [(-1,)]))
        by_value, _ = pickling.dump_call((lambda: 1, {}, [()]))
    assert results(this_caller(), by_name) == [1]
    with pytest.raises(pickle.UnpicklingError, match=r"compiled by cpython 3\.99, and this is cpython 3"):
        call.run(this_caller(), by_value)


@pytest.mark.parametrize("kind", ["path", "packages"])
def test_a_callers_module_is_imported_once_and_hidden_between_calls(tmp_path, kind):
    (tmp_path / "lent.py").write_text("import itertools\ncount = itertools.count()")
    caller = this_caller() | {kind: (str(tmp_path),)}
    pickled, _ = pickling.dump_call((lambda: next(importlib.import_module("lent").count), {}, [()]))
    assert [results(caller, pickled) for _ in range(3)] == [[0], [1], [2]]
    assert "lent" not in sys.modules and str(tmp_path) not in sys.path


def test_a_callers_module_goes_before_the_workers_of_that_name(tmp_path, monkeypatch):
    (tmp_path / "twin.py").write_text("whose = 'caller'")
    monkeypatch.setitem(sys.modules, "twin", pickle)
    caller = this_caller() | {"path": (str(tmp_path),), "modules": {"twin": str(tmp_path)}}
    pickled, _ = pickling.dump_call((lambda: importlib.import_module("twin").whose, {}, [()]))
    assert results(caller, pickled) == ["caller"]
    assert sys.modules["twin"] is pickle


def test_a_module_that_the_node_lacks_is_named_with_the_way_out():
    with pytest.raises(ModuleNotFoundError, match=r"'absent'.*register_pickle_by_value"):
        call.run(this_caller(), (None, b"cabsent\nthing\n."))


def test_the_stored_name_stays():
    assert call.FUNCTION == "admitq.workers.call.run" == f"{call.run.__module__}.{call.run.__name__}"
