"""What a kernel or an entry shares with others: structured resources, counts, textures and workgroups."""
