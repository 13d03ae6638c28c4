from .backends.distribution import Distribution as Distribution
from .backends.issue_form import IssueForm as IssueForm
from .backends.protocol import Backend as Backend
from .backends.protocol import Job as Job
from .backends.protocol import Option as Option
from .backends.protocol import Script as Script
from .backends.protocol import Switch as Switch
from .errors import UsageError as UsageError
from .results import Finding as Finding
from .results import Report as Report
from .web.server import serve as serve
from .workflows.bisect import assert_agree as assert_agree
from .workflows.bisect import bisect as bisect
from .workflows.check import check as check
from .workflows.compare.workflow import compare as compare
from .workflows.fix.workflow import fix as fix
from .workflows.precision.workflow import precision as precision
from .workflows.releases.workflow import releases as releases
from .workflows.triage.workflow import triage as triage

__version__: str
