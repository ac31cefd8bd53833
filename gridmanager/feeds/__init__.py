"""The downtimes that sites announce in OSG Topology and GOCDB. Only a child fetches and parses them."""
