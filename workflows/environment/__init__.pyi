from .grid import GridEnvironment as GridEnvironment
from .grid import parallel_env as parallel_env
