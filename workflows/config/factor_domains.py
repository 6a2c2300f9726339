"""Models of a factor's entry in a study file. Their docstrings appear in the JSON Schema."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from ...common.settings import Settings

_REQUIRED_KEYS = {
    "uniform": ("low", "high"),
    "normal": ("mean", "sd"),
    "lognormal": ("mean", "sd"),
    "triangular": ("low", "mode", "high"),
}
_OPTIONAL_KEYS = ("distribution", "low", "high", "levels")  # of every distribution


class FactorDomain(Settings):
    """The domain of a factor: a numeric range, a distribution or a list of values.

    Attributes:
        low: The lower bound of the range. It truncates a normal or lognormal distribution.
        high: The upper bound of the range. It truncates a normal or lognormal distribution.
        levels: The number of values to use: evenly spaced in a range, and equally probable in a distribution.
            By default the entire range is sampled.
        choices: The list of values, as an alternative to a range.
        scale: With `log`, the logarithm of the factor is uniform from `low` to `high`.
        distribution: The probability distribution, by default uniform.
        mean: The mean of a normal or lognormal factor before truncation, in the factor's own unit.
        sd: The standard deviation of a normal or lognormal factor before truncation, in the factor's own unit.
        mode: The most probable value of a triangular distribution.
    """

    low: float | None = None
    high: float | None = None
    levels: int | None = Field(default=None, ge=2, le=1000)
    choices: list[Any] | None = Field(None, min_length=1)
    scale: Literal["linear", "log"] | None = None
    distribution: Literal["uniform", "normal", "lognormal", "triangular"] | None = None
    mean: float | None = None
    sd: float | None = Field(default=None, gt=0)
    mode: float | None = None

    @property
    def has_distribution(self) -> bool:
        """Whether `distribution` is normal, lognormal or triangular."""
        return self.distribution not in (None, "uniform")

    @property
    def is_uniform(self) -> bool:
        """Whether the domain is a list of values, or a range on a linear scale with a constant density."""
        return not self.has_distribution and self.scale != "log"

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, value: Any) -> Any:
        if isinstance(value, list):
            raise ValueError(
                f"a list is ambiguous; expected {{low: ..., high: ...}} for a range, "
                f"or {{choices: {value}}} for discrete values"
            )
        return value if isinstance(value, dict | FactorDomain) else {"choices": [value]}

    @model_validator(mode="after")
    def _validate_fields(self) -> Self:
        keys = [name for name in FactorDomain.model_fields if getattr(self, name) is not None]
        if self.choices is not None and keys == ["choices"]:
            if not all(isinstance(choice, str | int | float) for choice in self.choices):
                raise ValueError(f"choices must be numbers or strings, not {self.choices}")
        else:
            self._validate_keys(keys)
            self._validate_numbers()
        return self

    def _validate_keys(self, keys: list[str]) -> None:
        """Check that `keys`, the names of the fields that are set, are those of `distribution`."""
        required_keys = _REQUIRED_KEYS[self.distribution or "uniform"]
        allowed_keys = (*required_keys, *_OPTIONAL_KEYS, *(() if self.has_distribution else ("scale",)))
        if set(required_keys) <= set(keys) <= set(allowed_keys):
            return
        if not self.has_distribution:
            if {"mean", "sd", "mode"}.isdisjoint(keys):
                raise ValueError(f"expected `low` and `high`, or only `choices`; got {keys}")
            raise ValueError(
                "`mean` and `sd` require `distribution: normal` or `lognormal`, "
                f"and `mode` requires `distribution: triangular`; got {keys}"
            )
        problems = [f"`{key}` is missing" for key in required_keys if key not in keys]
        problems += [f"`{key}` is not allowed" for key in keys if key not in allowed_keys]
        raise ValueError(
            f"a {self.distribution} distribution takes {', '.join(f'`{key}`' for key in required_keys)}; "
            + " and ".join(problems)
        )

    def _validate_numbers(self) -> None:
        low, high = self.low, self.high
        if low is not None and high is not None:
            if low > high:
                raise ValueError(f"`low` ({low:g}) must not exceed `high` ({high:g})")
            if self.mode is not None and not low <= self.mode <= high:
                raise ValueError(f"`mode` ({self.mode:g}) must be from `low` ({low:g}) to `high` ({high:g})")
            if self.scale == "log" and low <= 0:
                raise ValueError(f"`low` ({low:g}) must be above 0 with `scale: log`")
        if self.distribution == "lognormal" and self.mean is not None and self.mean <= 0:
            raise ValueError(
                f"`mean` ({self.mean:g}) must be above 0 in a lognormal distribution; "
                "`mean` and `sd` are those of the factor, not of its logarithm"
            )


class FactorConfig(FactorDomain):
    """The domain of a factor: a numeric range, a distribution or a list of values.

    Attributes:
        test: A different domain for the test cases. By default all splits use the same domain.
    """

    test: FactorDomain | None = None
