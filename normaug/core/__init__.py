"""Options, validation, planning and dispatch: everything between the interfaces and the kernels."""
