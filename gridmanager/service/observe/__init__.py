"""Follows the local queue and the sites, in both modes."""
