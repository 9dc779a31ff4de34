{ global: tenon_driver; local: *; };
