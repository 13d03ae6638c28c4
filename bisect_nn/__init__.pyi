from .backends.issue_form import IssueForm as IssueForm
from .backends.protocol import Backend as Backend
from .backends.protocol import Job as Job
from .backends.protocol import Option as Option
from .backends.protocol import Script as Script
from .backends.protocol import Switch as Switch
from .commands.asserting import assert_agree as assert_agree
from .commands.bisect import bisect as bisect
from .commands.check import check as check
from .commands.compare.workflow import compare as compare
from .commands.fix.workflow import fix as fix
from .commands.precision.workflow import precision as precision
from .commands.releases.workflow import releases as releases
from .commands.triage.workflow import triage as triage
from .core.errors import UsageError as UsageError
from .core.results import Finding as Finding
from .core.results import Report as Report
from .environments.distribution import Distribution as Distribution
from .web.server import serve as serve

__version__: str
