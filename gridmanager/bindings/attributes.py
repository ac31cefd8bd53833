"""The job attributes that we read, copy and keep."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from gridmanager.bindings.configuration import configured_list
from gridmanager.core import attributes as ours

OURS = (
    *(ours.INTENT, ours.ATTEMPT, ours.NOT_BEFORE, ours.ORIGIN, ours.MOVES),
    *(ours.PROXY_SOURCE, ours.PROXY_DUE, ours.SITE_USER, ours.DENIED, ours.HOLDS_BEFORE, ours.COPY),
)


def _names(words: str) -> tuple[str, ...]:
    return tuple(words.split())


LOCAL = OURS + _names("""
    LastJobStatus NumHolds LastHoldReasonCode ShadowBday RemoteWallClockTime
    ClusterId ProcId GlobalJobId Owner JobStatus GridResource GridJobId GridJobStatus Managed EnteredCurrentStatus Iwd
    ScitokensFile x509userproxy HoldReason HoldReasonCode ExitCode ExitSignal ExitBySignal GridResourceUnavailableTime
    CurrentStatusUnknown JobLeaseDuration JobLeaseExpiration DelegatedProxyExpiration GridAlternatives User
    ManagedManager ReleaseReason NumSystemHolds Nonessential Err NumJobCompletions
""")
# With these a job can be told from others, have its lease renewed, and be removed.
ESSENTIAL = (ours.INTENT, ours.SITE_USER, ours.COPY, *_names("""
    ClusterId ProcId GlobalJobId Owner User JobStatus GridResource GridJobId GridJobStatus Managed ManagedManager
    EnteredCurrentStatus Iwd ScitokensFile x509userproxy JobLeaseDuration JobLeaseExpiration HoldReasonCode
"""))  # fmt: skip

POLLED = _names("""
    ClusterId ProcId JobStatus SubmitterGlobalJobId EnteredCurrentStatus JobFinishedHookDone StageInFinish
    HoldReasonCode HoldReasonSubCode
""")
DETAILED = POLLED + _names("HoldReason LeaveJobInQueue RoutedFromJobId ServerTime")
ENDING = _names("ClusterId ProcId JobStatus ExitCode ExitSignal ExitBySignal RemoveReason")
UNSTARTED = _names("LastJobStatus HoldReasonCode LastHoldReasonCode JobStartDate")  # These tell if it never ran.
SPELLINGS = frozenset(LOCAL + DETAILED)
LOWER_CASE = frozenset(name.lower() for name in SPELLINGS)

# All that a site may write into a local job, besides what the job chirps. CONDORC_ATTRS_TO_COPY replaces it.
COPIED_BACK = _names("""
    BytesSent BytesRecvd CompletionDate JobRunCount JobStartDate ExitBySignal ExitSignal ExitCode ExitReason
    JobCurrentStartDate JobCurrentStartExecutingDate JobLastStartDate ShadowBday RemoteSysCpu RemoteUserCpu NumCkpts
    NumJobStarts NumJobReconnects NumShadowExceptions NumShadowStarts NumJobMatches NumRestarts RemoteWallClockTime
    LastRemoteWallClockTime JobCoreDumped ImageSize MemoryUsage ResidentSetSize ProportionalSetSizeKb DiskUsage
    ScratchDirFileCount SpooledOutputFiles CpusUsage CpusProvisioned DiskProvisioned MemoryProvisioned
""")

# The local job's identity, policy, logs and bookkeeping, which its remote copy must not inherit.
NOT_SENT = _names("""
    ClusterId ProcId User Owner OsUser GlobalJobId MyType TargetType GridResource GridJobId GridJobStatus Managed
    GridAlternatives GridResourceUnavailableTime CurrentStatusUnknown LastRemoteStatusUpdate DelegatedProxyExpiration
    StageInStart StageInFinish StageOutStart StageOutFinish SpooledOutputFiles JobFinishedHookDone FileSystemDomain
    UserLog UserLogUseXML DAGManNodesLog NotifyUser OnExitHold OnExitRemove PeriodicHold PeriodicRelease PeriodicRemove
    PeriodicVacate AllowedJobDuration AllowedExecuteDuration ServerTime CondorPlatform CondorVersion JobStatus
    LastJobStatus HoldReason HoldReasonCode HoldReasonSubCode LastHoldReason LastHoldReasonCode LastHoldReasonSubCode
    NumHolds NumHoldsByReason ReleaseReason LastReleaseReason JobStatusOnRelease LastJobLeaseRenewal JobLeaseDuration
    TimerRemove JobLeaseExpiration AutoClusterId AutoClusterAttrs TotalSubmitProcs QDate EnteredCurrentStatus
    ExitCode ExitSignal CompletionDate ShadowBday x509UserProxySubject x509UserProxyExpiration x509UserProxyEmail
    x509UserProxyVOName x509UserProxyFirstFQAN x509UserProxyFQAN AuthTokenSubject AuthTokenIssuer AuthTokenGroups
    AuthTokenId AuthTokenScopes AuthTokenProject JobMaterializeDigestFile JobMaterializeItemsFile JobMaterializeLimit
    JobMaterializeMaxIdle JobMaterializeNextProcId JobMaterializeNextRow JobMaterializeDate JobMaterializePaused
    JobSetId JobSetName JobSuccessExitCode ManagedManager RemoveReason ExitReason ToE TerminationPending VacateReason
    VacateReasonCode VacateReasonSubCode NumVacates NumVacatesByReason LastVacateTime SubmitVersion
""")

ZEROED_AT_SITE = _names("""
    CurrentHosts ExitStatus NumCkpts NumRestarts NumSystemHolds CommittedTime CommittedSlotTime CumulativeSlotTime
    TotalSuspensions LastSuspensionTime CumulativeSuspensionTime CommittedSuspensionTime JobNotification
    NumJobStarts NumJobCompletions
""")

# The bindings give these a value of their own unless told otherwise, and an empty `Arguments` would hide `Args`.
SUBMIT_DEFAULTS = _names("""
    Arguments Environment TransferIn TransferOut TransferErr FileSystemDomain ShouldTransferFiles WhenToTransferOutput
""")

_DESCRIBING = _names("""
    Cmd Args Arguments Env Environment Iwd In Out Err TransferInput TransferOutput TransferOutputRemaps JobUniverse
    TransferIn TransferOut TransferErr TransferExecutable Requirements LeaveJobInQueue ScitokensFile x509userproxy
""")
_RESERVED = frozenset(name.lower() for name in NOT_SENT + _DESCRIBING)


def _is_reserved(name: str) -> bool:
    """Whether it is one that says whose the job is, what it runs, or how it is managed."""
    lower = name.lower()
    return lower in _RESERVED or lower.startswith(("gridmanager", "remote_", "submit_", "periodic", "onexit"))


def chirped(names: Iterable[str]) -> list[str]:
    """Those that a running job may set for itself."""
    matching: list[str] = []
    every = list(names)
    for pattern in configured_list("CHIRP_DELAYED_UPDATE_PREFIX"):
        start, wanted = pattern.partition("*")[0].lower(), pattern.lower()
        matching += (name for name in every if name.lower().startswith(start) and fnmatchcase(name.lower(), wanted))
    # However wide a pattern is, a site sets nothing that names the job, its files or its policy.
    return [
        name for name in dict.fromkeys(matching) if name.isascii() and name.isidentifier() and not _is_reserved(name)
    ]
