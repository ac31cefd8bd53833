"""HTCondor-C: sites that are remote schedds."""
