"""A user's own Streamlit page around the chat. Its users are made up."""

import streamlit as st

import rath.ui
from tests.support.ui_desk import desk, guard

user = st.sidebar.radio("User", ["ann", "bob"])


def chat():
    rath.ui.chat(
        desk,
        store="a.db",
        provider="openai/m",
        middleware=[guard] if "guarded" in st.query_params else [],
        deps="sample-1",
        owner=f"{st.query_params['test']}/{user}",
    )


@st.dialog("Help desk", width="large")
def dialog():
    chat()


if "dialog" not in st.query_params:
    chat()
elif st.button("Open the help desk"):
    dialog()
