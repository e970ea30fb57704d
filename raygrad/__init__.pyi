from .errors import CollectiveError as CollectiveError
from .errors import ConfigurationError as ConfigurationError
from .errors import LaunchError as LaunchError
from .errors import NotRecordedError as NotRecordedError
from .errors import RaygradError as RaygradError
from .errors import RunFolderError as RunFolderError
from .stats.measure import measure as measure
from .stats.weight_stats import WeightStats as WeightStats
