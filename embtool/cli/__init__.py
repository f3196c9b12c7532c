"""The command line: parse, call one function, render. Typer and rich live only here."""
