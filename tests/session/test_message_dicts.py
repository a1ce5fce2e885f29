import enum

import pytest

from rath import DataError, File, Image, Session


def test_one_dict_is_not_a_list_of_messages():
    with pytest.raises(DataError, match="list of dicts"):
        Session.from_messages({"role": "user", "content": "Hi"})


def test_attachments_that_were_written_can_be_read():
    parts = Image("HTTPS://files.invalid/a.png"), File(b"a,b", filename="t.csv")
    session = Session().user("See", *parts)
    assert Session.from_messages(session.to_messages()) == session


def test_a_role_may_be_a_member_of_a_string_enum():
    role = enum.Enum("Role", {"USER": "user"}, type=str).USER
    read = Session.from_messages([{"role": role, "content": "Hi"}])
    assert read.to_messages() == [{"role": "user", "content": "Hi"}]
