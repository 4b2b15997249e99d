"""The passes over --data that the rules make. They are imported only when there is data, to keep a dry run quick."""
