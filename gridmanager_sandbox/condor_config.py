"""The HTCondor configuration of a sandbox pool."""

import pwd
from collections.abc import Mapping
from pathlib import Path

from gridmanager_sandbox.host import LOOPBACK, current_user, daemon_user
from gridmanager_sandbox.install import Installation

SUPER_USERS = f"root condor {daemon_user()} {current_user()}"
DAEMON_FOLDERS = ("log", "spool", "lock", "run", "execute", "secrets")

# Left at their defaults, these would put files in /tmp, /etc/condor or a home folder, or read them from there.
CONTAINED = {
    **{part.upper(): f"$(LOCAL_DIR)/{part}" for part in DAEMON_FOLDERS},
    **{
        f"{daemon}_ADDRESS_FILE": f"$(RUN)/{daemon.lower()}"
        for daemon in ("COLLECTOR", "NEGOTIATOR", "SCHEDD", "STARTD", "JOB_ROUTER")
    },
    "LOCAL_CONFIG_FILE": "",
    "LOCAL_CONFIG_DIR": "",
    "USER_CONFIG_FILE": "",
    "TMP_DIR": "$(LOCAL_DIR)/tmp",
    "FS_LOCAL_DIR": "$(TMP_DIR)",
    "LOCAL_DISK_LOCK_DIR": "$(TMP_DIR)/locks",
    "C_GAHP_LOG": "$(TMP_DIR)/CGAHPLog.$(USERNAME)",
    "C_GAHP_LOCK": "$(TMP_DIR)/CGAHPLock.$(USERNAME)",
    "C_GAHP_WORKER_THREAD_LOG": "$(TMP_DIR)/CGAHPWorkerLog.$(USERNAME)",
    "C_GAHP_WORKER_THREAD_LOCK": "$(TMP_DIR)/CGAHPWorkerLock.$(USERNAME)",
    "ARC_GAHP_LOG": "$(TMP_DIR)/ArcGahpLog.$(USERNAME)",
    "SEC_PASSWORD_DIRECTORY": "$(SECRETS)",
    "SEC_TOKEN_POOL_SIGNING_KEY_FILE": "$(SECRETS)/POOL",
    "SEC_TOKEN_SYSTEM_DIRECTORY": "$(SECRETS)/tokens",
    "SEC_SYSTEM_KNOWN_HOSTS": "$(SECRETS)/known_hosts",
    "TRUST_DOMAIN_CAFILE": "$(SECRETS)/ca.pem",
    "TRUST_DOMAIN_CAKEY": "$(SECRETS)/ca.key",
    "MAIL": "/bin/true",
    "CREATE_CORE_FILES": "false",
    "BASE_CGROUP": "",
    "USE_PROCD": "false",
    # Left to track processes themselves, these two crash when many come and go.
    "STARTD.USE_PROCD": "true",
    "STARTER.USE_PROCD": "true",
    "DISCARD_SESSION_KEYRING_ON_STARTUP": "false",
    "SEC_USE_FAMILY_SESSION": "false",  # Daemons share one only when a condor_master starts them.
}

NETWORK = {
    "CONDOR_HOST": LOOPBACK,
    "NETWORK_INTERFACE": LOOPBACK,
    "BIND_ALL_INTERFACES": "false",
    "ENABLE_IPV6": "false",
    "NETWORK_HOSTNAME": "localhost",
    "UID_DOMAIN": "localhost",
    "USE_SHARED_PORT": "false",
    "WANT_UDP_COMMAND_SOCKET": "false",  # A reserved port is reserved for TCP only.
}

OPEN = {
    "SEC_DEFAULT_AUTHENTICATION_METHODS": "FS",
    "SEC_CLIENT_AUTHENTICATION_METHODS": "FS,SCITOKENS,SSL",
    "ALLOW_READ": "*",
    "ALLOW_WRITE": "*",
    "ALLOW_DAEMON": "*",
    "ALLOW_NEGOTIATOR": "*",
    "ALLOW_ADMINISTRATOR": "*",
}

# On top of the package's own security settings, which expect the daemons' account to be `condor`.
PACKAGED = {
    "USE_SHARED_PORT": "true",
    **{f"ALLOW_{level}": f"$(ALLOW_{level}) {daemon_user()}@*" for level in ("DAEMON", "NEGOTIATOR", "ADMINISTRATOR")},
}

# What an old pool needs, and a current one that sends it jobs. Old daemons offer no FS channel binding, and Debian's
# 23.9.6 can't receive a delegation with its own OpenSSL, so proxies are copied instead.
OLD_PEERS = {"SEC_FS_ENFORCE_CHANNEL_BINDING": "false", "DELEGATE_JOB_GSI_CREDENTIALS": "false"}

QUICK = {
    "NEGOTIATOR_INTERVAL": 1,
    "NEGOTIATOR_CYCLE_DELAY": 1,
    "NEGOTIATOR_MIN_INTERVAL": 1,
    "SCHEDD_MIN_INTERVAL": 1,
    "SCHEDD_INTERVAL": 5,
    "SCHEDD_INTERVAL_TIMESLICE": 1,  # Else one slow pass on a busy machine puts off the next twenty times as long.
    "PERIODIC_EXPR_INTERVAL": 1,
    "PERIODIC_EXPR_TIMESLICE": 0.1,
    "UPDATE_INTERVAL": 5,
    "GRIDMANAGER_JOB_PROBE_INTERVAL": 2,
    "GRIDMANAGER_CONTACT_SCHEDD_DELAY": 1,
    "C_GAHP_CONTACT_SCHEDD_DELAY": 1,
}

LIGHT = {
    "CONDOR_FSYNC": "false",
    "RUNBENCHMARKS": "false",
    "ENABLE_URL_TRANSFERS": "false",
    "STARTD_DETECT_GPUS": "",
    "DOCKER": "",
    "SINGULARITY": "",
    "JAVA": "",
}

COUNTING = {"SCHEDD_DEBUG": "D_COMMAND", "MAX_SCHEDD_LOG": 0}


def pool_settings(
    installation: Installation, folder: Path, name: str, address: str, slots: int, quick: bool
) -> dict[str, object]:
    account = pwd.getpwnam(daemon_user())
    return {
        "RELEASE_DIR": installation.release,
        "LIBEXEC": installation.libexec,
        "LOCAL_DIR": folder,
        "CONDOR_IDS": f"{account.pw_uid}.{account.pw_gid}",
        "SCHEDD_NAME": name,
        "COLLECTOR_HOST": address,
        "QUEUE_SUPER_USERS": SUPER_USERS,
        "SCHEDD_SEND_RESCHEDULE": slots > 0,
        "NUM_CPUS": slots or 1,
        "MEMORY": 1024 * (slots or 1),
        "NUM_SLOTS_TYPE_1": slots or 1,
        "SLOT_TYPE_1": "cpus=1",
        "SLOT_TYPE_1_PARTITIONABLE": "false",
        "DAEMON_SOCKET_DIR": folder / "lock" / "sock",
        "SHARED_PORT_DAEMON_AD_FILE": folder / "run" / "shared_port",
        **CONTAINED,
        **NETWORK,
        **({} if installation.binds_channels else OLD_PEERS),
        **(QUICK if quick else {}),
        **LIGHT,
        **COUNTING,
    }


def access(installation: Installation, packaged: bool) -> str:
    """The lines that say how the daemons are reached, and who may do what."""
    if not packaged:
        return render(OPEN)
    template = "recommended" if installation.version >= (23, 10) else "recommended_v9_0"
    return f"use security : {template}\n{render(PACKAGED)}"


def render(settings: Mapping[str, object]) -> str:
    """A key that ends in `@` begins a value of several lines."""
    return "".join(f"{key}={value}\n" if key.endswith("@") else f"{key} = {value}\n" for key, value in settings.items())
