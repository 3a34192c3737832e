def audit_page(record, rows):
    return ""
