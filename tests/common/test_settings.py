"""Introspection of settings models, and lookup of built-in files."""

from typing import Literal

import pytest

from turnlink.common.settings import Settings, iter_leaf_settings, list_built_in_files


class Section(Settings):
    size: int = 1


type Mode = Literal["fast", "slow"]
type Flag = bool
type OptionalSection = Section | None


class AliasedSettings(Settings):
    mode: Mode = "fast"
    flag: Flag = False
    section: OptionalSection = None


def test_choices_of_type_alias_are_case_insensitive():
    assert AliasedSettings(mode="SLOW").mode == "slow"


def test_type_alias_of_bool_accepts_bool():
    assert AliasedSettings(flag=True).flag is True


def test_absent_section_with_type_alias_is_not_leaf_setting():
    assert [path for path, _, _ in iter_leaf_settings(AliasedSettings())] == ["mode", "flag"]


def test_directory_without_built_in_files_raises(tmp_path):
    with pytest.raises(FileNotFoundError, match="no built-in study matches"):
        list_built_in_files(tmp_path, "study")
