"""Values that depend on time: constants, formulas, users' functions and samples."""
