"""Reading sequences by connectionist temporal classification (CTC)."""
