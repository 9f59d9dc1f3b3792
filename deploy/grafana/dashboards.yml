apiVersion: 1
providers:
  - name: alh
    type: file
    folder: alh
    folderUid: alh
    options:
      path: /etc/grafana/dashboards
