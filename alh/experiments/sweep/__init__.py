"""`alh sweep`: steps of load on one server, and the highest that meets the SLOs."""
