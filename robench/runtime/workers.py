"""Whether worker processes can be started here."""

import ast
import linecache
import logging
import multiprocessing
import pickle
import sys
import threading
import traceback
from functools import cache

from robench.core.errors import first_line

log = logging.getLogger(__name__)


def can_start_workers(work: object) -> bool:
    """Where they are not forked, as on macOS and Windows, each runs the main script again and gets `work` pickled."""
    method = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    if method == "fork":
        return True
    if script := _unguarded_script():
        _warn_once(f'put the code of {script} under if __name__ == "__main__":')
        return False
    try:
        pickle.dumps(work)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        _warn_once(f"make the data picklable ({first_line(error)[:100]})")
        return False
    return True


@cache
def _warn_once(remedy: str) -> None:
    log.warning("Images are loaded in this process alone. For workers, %s", remedy)


def _unguarded_script() -> str | None:
    """The main script, if running it again would come back to this call."""
    main = vars(sys.modules["__main__"])
    if not (script := main.get("__file__")):
        return None
    stack = traceback.walk_stack(sys._current_frames()[threading.main_thread().ident or 0])
    lines = [line for frame, line in stack if frame.f_globals is main]
    guards = [
        node
        for node in ast.walk(ast.parse("".join(linecache.getlines(script))))
        if isinstance(node, ast.If) and "__name__" in ast.unparse(node.test)
    ]
    guarded = any(node.lineno <= line <= (node.end_lineno or 0) for node in guards for line in lines)
    return None if guarded or script.endswith("__main__.py") else script
