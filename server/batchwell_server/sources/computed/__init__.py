"""What a spec computes from each record before its roles are read: transforms, filters and templates."""
