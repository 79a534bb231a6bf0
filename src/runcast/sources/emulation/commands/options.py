"""Reading the options that another program takes before the command that it starts."""

from collections.abc import Collection, Mapping, Sequence


def split_options(
    words: Sequence[str], switches: Collection[str], short: Mapping[str, str]
) -> tuple[dict[str, str], list[str]]:
    """The options by their long names with hyphens, and the words after them. All but the switches take a value."""
    options, rest = {}, list(words)
    while rest and rest[0].startswith("-") and rest[0] != "-":
        word = rest.pop(0)
        if word == "--":
            break
        if word.startswith("--"):
            name, has_value, value = word[2:].partition("=")
            name = name.replace("_", "-")
        else:
            name, has_value, value = short.get(word[1], word[1]), word[2:], word[2:].removeprefix("=")
        takes_next = not has_value and name not in switches and rest
        options[name] = rest.pop(0) if takes_next else value
    return options, rest
