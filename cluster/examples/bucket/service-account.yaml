apiVersion: v1
kind: ServiceAccount
metadata:
  name: nemoserve
  annotations:
    eks.amazonaws.com/role-arn: arn:aws:iam::111122223333:role/nemoserve
