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
SUBMITTED = "GridManagerSubmittedValues"
STAGED = "GridManagerStaged"  # A prefix, before the name of the attribute that is to get the value.
