"""The account that HTCondor's daemons use for their own files and mail."""

import os
import pwd

from gridmanager.bindings.configuration import configured


def condor_account() -> pwd.struct_passwd | None:
    ids = os.environ.get("CONDOR_IDS") or str(configured("CONDOR_IDS") or "")
    try:
        return pwd.getpwuid(int(ids.partition(".")[0])) if ids else pwd.getpwnam("condor")
    except (KeyError, ValueError):
        return None
