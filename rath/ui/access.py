"""Identifying the browser by a cookie, and checking the token of `rath ui`."""

import hashlib
import hmac
import re
import secrets

import streamlit as st

_VISITOR = "rath_visitor"


def visitor() -> str:
    """Return a random id for this browser, which is kept in a cookie."""
    known = st.context.cookies.get(_VISITOR)
    if isinstance(known, str) and re.fullmatch("[0-9a-f]{24}", known):
        return known
    new: str = st.session_state.setdefault(_VISITOR, secrets.token_hex(12))
    _set_cookie(_VISITOR, new)
    return new


def has_token(token: str, port: int) -> bool:
    """Whether this browser has presented the token. If so, move it from the URL to a cookie."""
    name, proof = f"rath_token_{port}", _digest(token)  # Browsers share cookies between ports.
    if hmac.compare_digest(_digest(st.query_params.get("token", "")), proof):
        st.session_state[name] = True
        del st.query_params["token"]
    if hmac.compare_digest(_digest(str(st.context.cookies.get(name))), _digest(proof)):
        return True
    if st.session_state.get(name):
        _set_cookie(name, proof)
        return True
    return False


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()


def _set_cookie(name: str, value: str) -> None:
    cookie = f"{name}={value}; path=/; max-age=34560000; samesite=lax"
    st.html(f"<script>document.cookie = '{cookie}'</script>", unsafe_allow_javascript=True)
