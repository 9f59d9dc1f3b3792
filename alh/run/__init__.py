"""What a soak, a watch and a replay share: the recorder, its outlets, signals and fitting."""
