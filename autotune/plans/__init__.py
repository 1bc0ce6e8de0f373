"""Working with saved plans: folders of them, and comparing, explaining, pinning and checking one."""
