"""Our own attributes on local jobs. They outlive releases: see docs/architecture.md before changing one."""

INTENT = "GridManagerIntent"
ATTEMPT = "GridManagerAttempt"
NOT_BEFORE = "GridManagerNotBefore"
ORIGIN = "GridManagerOrigin"
MOVES = "GridManagerMoves"
PROXY_SOURCE = "GridManagerProxyExpiration"
PROXY_DUE = "GridManagerProxyRefreshTime"
SITE_USER = "GridManagerSiteUser"
DENIED = "GridManagerDeniedBySite"
HOLDS_BEFORE = "GridManagerHoldsBefore"
OUTPUT_WAITS = "output"  # Takes the place of the count in HOLDS_BEFORE.
COPY = "GridManagerCopy"
SUBMITTED = "GridManagerSubmittedValues"
STAGED = "GridManagerStaged"  # A prefix, before the name of the attribute that is to get the value.
ABORT_LOGGED = "JobAbortEventLogged"  # HTCondor's. The 25.14 schedd logs no removal of a job that has it.
