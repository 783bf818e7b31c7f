"""What schedules take and give: a problem on views of tensors, a target, and plans with their modelled time."""
