"""The script that Streamlit runs for `rath ui`.

It has a folder of its own, because Streamlit puts that first on `sys.path`, where other modules
would hide the user's. It is no temporary file, because the ids of a page's widgets follow from its
path, and a tab that stays open over a restart needs the same ones.
"""

from rath.ui import server

if __name__ == "__main__":
    server.page()
