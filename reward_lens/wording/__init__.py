"""Every sentence of a result, a note or a warning, made from codes and facts."""
