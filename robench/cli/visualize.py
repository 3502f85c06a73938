import click


@click.command()
def visualize() -> None: ...
