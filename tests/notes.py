from steadydet.core.reporter import Reporter


class Notes(list, Reporter):
    """A reporter that is also the list of the messages sent to it."""

    note = line = list.append
