"""The experiments of the SGDR paper. `presets` imports no framework, for the command's help."""
