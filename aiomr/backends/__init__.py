"""Back ends start workers, talk to them and kill them. They decide nothing."""
