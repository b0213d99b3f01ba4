"""For the tests of the fast path: any job reports which way its worker took to it."""

import os
import pickle
import traceback
from contextlib import suppress
from pathlib import Path

import admitq


class Telling:
    """A serializer. A call is loaded just before it is made, so that stack is the job's own."""

    dumps = staticmethod(pickle.dumps)

    @staticmethod
    def loads(data):
        if isinstance(value := pickle.loads(data), tuple) and (job := os.environ.get("RQ_JOB_ID")):
            through_rq = any(frame.f_code.co_name == "perform_job" for frame, _ in traceback.walk_stack(None))
            with suppress(FileExistsError), Path(os.environ["TEST_PATHS"], job).open("x") as note:
                note.write("RQ" if through_rq else "fast")
        return value


class Subclass(admitq.Worker):
    pass
