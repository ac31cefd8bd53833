"""Everything that talks to HTCondor, and the child processes in which it does so."""
