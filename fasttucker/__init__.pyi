from . import datasets as datasets
from . import metrics as metrics
from . import ops as ops
from . import plots as plots
from . import reference as reference
from .completion.completer import Completer as Completer
from .completion.completer import complete as complete
from .data.observations import Observations as Observations
from .estimator import Imputer as Imputer
from .io.notes import ReadWarning as ReadWarning
from .io.read import read as read
from .models import CP as CP
from .models import NCF as NCF
from .models import TGL as TGL
from .models import CoSTCo as CoSTCo
from .models import KaBiN as KaBiN
from .models import NeuMF as NeuMF
from .models import NeuTucF as NeuTucF
from .models import Tucker as Tucker
from .training.decomposition.decompose import decompose as decompose
from .training.fold_in import fold_in as fold_in
from .training.history import History as History
from .training.loop import fit as fit

__version__: str
