"""HTCondor's bindings and ClassAds with their traps covered, for the access point and the drivers alike."""
