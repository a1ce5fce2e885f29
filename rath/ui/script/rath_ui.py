"""The script that Streamlit runs for `rath ui`.

It has its own folder because Streamlit puts that folder first on `sys.path`, where sibling modules
would shadow the user's. It is not a temporary file because widget ids derive from its path, and a
tab that stays open across a restart needs the same ids.
"""

from rath.ui import server

if __name__ == "__main__":
    server.page()
