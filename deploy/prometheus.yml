scrape_configs:
  - job_name: tailrace
    scrape_interval: 5s
    static_configs:
      - targets: ["tailrace:8000"]
