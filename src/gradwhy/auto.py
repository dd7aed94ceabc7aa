"""`%load_ext gradwhy.auto` watches every later cell of a notebook, and shows a report under those that train."""

from gradwhy.api.cells import current_run as current_run
from gradwhy.api.cells import load_ipython_extension as load_ipython_extension
from gradwhy.api.cells import unload_ipython_extension as unload_ipython_extension
